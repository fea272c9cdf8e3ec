"""The records of the other trainers' formats."""

from reshard.containers.dcp import INDEX
from reshard.formats.format import Format
from reshard.formats.trainers import automodel, dcp, ranks, verl

VERL = Format(verl.FORMAT, "verl", ranks.has_verl_ranks, verl.read, parallel=False)
AUTOMODEL = Format(automodel.FORMAT, "NeMo Automodel", automodel.detect, automodel.read, parallel=False)
DCP = Format(dcp.FORMAT, "DCP", lambda files: INDEX in files, dcp.read, parallel=False)

TRAINERS = (VERL, AUTOMODEL, DCP)
