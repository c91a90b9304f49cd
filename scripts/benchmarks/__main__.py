"""The main CPU benchmarks, as Markdown tables: python -m scripts.benchmarks"""

import argparse
import sys

from scripts.benchmarks import commands, cores, training
from scripts.benchmarks.markdown import print_machine

argparse.ArgumentParser(description=__doc__).parse_args()

print_machine("cpu")
agreed = training.print_table(training.DEFAULT_WORKLOADS["cpu"], "cpu")
commands.print_cache_table()
cores.print_table()
sys.exit(None if agreed else training.MISMATCH_MESSAGE)
