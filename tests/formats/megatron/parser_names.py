"""Write the name of every argument of Megatron-LM's parser: python -m ... OUT."""

import argparse
import json
import sys
from pathlib import Path

from tests.oracle.ranks import stand_ins

stand_ins.install()
with stand_ins.mocked("triton"):
    from megatron.training.arguments import add_megatron_arguments

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    add_megatron_arguments(parser)
    Path(sys.argv[1]).write_text(json.dumps(list(vars(parser.parse_args([])))))
