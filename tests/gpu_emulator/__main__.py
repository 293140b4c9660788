"""Run the acjax command line on an emulated GPU: python -m gpu_emulator H100 sweep forest"""

import sys

from acjax.cli.main import main
from gpu_emulator.emulator import emulate_gpu

if __name__ == "__main__":
    with emulate_gpu(sys.argv.pop(1)):
        main()
