"""The book in JupyterLab: its folder of pages, its server, and the index's box for an error."""
