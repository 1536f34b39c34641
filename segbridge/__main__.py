"""The entry point of `python -m segbridge`, which `torchrun` requires."""

from segbridge.cli.app import main

main()
