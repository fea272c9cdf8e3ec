"""The records of the other trainers' formats."""

from reshard.containers.dcp import INDEX
from reshard.formats.format import Format
from reshard.formats.trainers import automodel, dcp

AUTOMODEL = Format(automodel.FORMAT, "NeMo Automodel", automodel.detect, automodel.read, parallel=False)
DCP = Format(dcp.FORMAT, dcp.TITLE, lambda files: INDEX in files, dcp.read, parallel=False, rest=dcp.REST)

TRAINERS = (AUTOMODEL, DCP)
