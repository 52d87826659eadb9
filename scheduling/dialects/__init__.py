"""The dialects: how PBS, Grid Engine and Slurm each describe a job, and what the job sees.

A dialect turns a script and its options into one `JobSpec`, and later supplies that system's
environment variables when the job runs. Nothing here uses Django.

- parsing.py builds a submission from defaults, directives and command-line options.
- pbs/, sge/ and slurm/ have each system's option table (options.py) and its `Dialect`.
- job_environment.py works out the variables, files and output paths of one run.
- script_editing/ goes the other way, and writes directives into a script.
"""

from scheduling.dialects.base import Dialect
from scheduling.dialects.pbs import Pbs
from scheduling.dialects.sge import GridEngine
from scheduling.dialects.slurm import Slurm

PBS = Pbs()
SGE = GridEngine()
SLURM = Slurm()
DIALECTS: dict[str, Dialect] = {dialect.name: dialect for dialect in (PBS, SGE, SLURM)}
