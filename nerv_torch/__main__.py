"""`python -m nerv_torch` is the `nerv-torch` command."""

from .cli import main

if __name__ == "__main__":
    main()
