"""True-to-size PDFs of stickers, markers and the colour chart."""
