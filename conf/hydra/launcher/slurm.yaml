# Submits shards of jobs to Slurm as a job array. null leaves a setting to the cluster.
_target_: hydra_plugins.fracbp_plugins.plugins.SlurmLauncher
tasks: 4 # shards; the jobs of each train together
array_parallelism: 256 # tasks that may run at one time
wait: true # false: return as soon as the tasks are queued

partition: null
account: null
qos: null
constraint: null
timeout_min: 60
cpus_per_task: 4
gpus_per_node: null
gres: null
mem_gb: null
name: fracbp
setup: [] # shell lines to run first, like "module load cuda"
additional_parameters: {} # any other option of sbatch

signal_delay_s: 120 # Slurm warns this long before the time limit; at most half of that limit is used
max_requeues: 100
