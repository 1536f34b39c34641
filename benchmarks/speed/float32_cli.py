"""`python -m benchmarks.speed.float32_cli ARGUMENTS` is the segbridge command as on a CPU without bfloat16."""

import sys
from unittest.mock import patch

FLOAT32_CLI_COMMAND = (sys.executable, "-m", "benchmarks.speed.float32_cli")

if __name__ == "__main__":
    from segbridge.cli.app import main

    with patch("shared.runtime.device._has_native_bfloat16", return_value=False):
        main()
