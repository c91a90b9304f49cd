"""Uses a launcher as Optuna's sweeper does, whose pinned dependencies keep it out of the tests."""

from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper


class OptunaSweeper(Sweeper):
    def setup(self, *, hydra_context, task_function, config):
        self.launcher = Plugins.instance().instantiate_launcher(hydra_context, task_function, config)

    def sweep(self, arguments):
        for seed in range(2):
            [returned] = self.launcher.launch([(*arguments, f"seed={seed}")], initial_job_idx=seed)
            print("told", float(returned.return_value))
