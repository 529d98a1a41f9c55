"""Run the exporters, and note what each trace assumed."""
