import reshard.checkout  # noqa: F401
from reshard.cli import main

main()
