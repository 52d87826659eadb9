"""From a script and options to a JobSpec, and each system's job environment. No Django here."""

from scheduling.dialects.base import Dialect
from scheduling.dialects.pbs import Pbs
from scheduling.dialects.sge import GridEngine
from scheduling.dialects.slurm import Slurm

PBS, SGE, SLURM = Pbs(), GridEngine(), Slurm()
DIALECTS: dict[str, Dialect] = {dialect.name: dialect for dialect in (PBS, SGE, SLURM)}
