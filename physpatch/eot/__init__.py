"""Expectation over transformation (EOT): sampling and rendering views of a printed patch."""
