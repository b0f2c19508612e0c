"""`python -m raybuffer`, the same as the `raybuffer` command."""

from raybuffer.cli import main

if __name__ == "__main__":
    main()
