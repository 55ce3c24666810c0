"""The only code that imports cudnn."""
