"""`python -m tuner` is the `cudnn-tuner` command."""

from tuner.cli import main

if __name__ == "__main__":
    main()
