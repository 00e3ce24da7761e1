"""The notebooks' measurements and analyses, and running the notebooks with papermill."""
