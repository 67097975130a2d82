"""`vlprompt train` under the name that scripts written for CoOp call."""

import sys

from vlprompt.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
