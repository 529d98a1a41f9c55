"""The known causes of errors, one file for each page. `torchbook.why.store` reads them."""
