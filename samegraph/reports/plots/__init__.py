"""The plots of the HTML report and of `--svg`."""
