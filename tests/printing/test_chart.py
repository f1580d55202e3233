import numpy as np
import pytest

import physpatch
from physpatch.imaging.fiducials import detect_fiducials
from tests.support.paths import REPOSITORY_ROOT
from tests.support.photo_simulator import render_pdf_page

MM_PER_PX = 25.4 / 144  # `render_pdf_page` rasterises at 144 dpi.


@pytest.mark.parametrize(("paper", "page_size_pt"), [("a4", (595, 842)), ("letter", (612, 792))])
def test_fiducial_spacing_is_independent_of_paper_size(tmp_path, paper, page_size_pt):
    page = render_pdf_page(physpatch.print_chart(out=tmp_path / "chart.pdf", paper=paper))
    assert np.divide(page.size, 2) == pytest.approx(page_size_pt, abs=1)
    fiducials = detect_fiducials(page)
    assert sorted(fiducials) == list(range(200, 206))
    diagonal_mm = (fiducials[205] - fiducials[200]).mean(0) * MM_PER_PX
    assert diagonal_mm == pytest.approx((162, 216), abs=0.3)


def test_generated_chart_matches_committed_pdf(tmp_path):
    generated = render_pdf_page(physpatch.print_chart(out=tmp_path / "chart.pdf"))
    committed = render_pdf_page(REPOSITORY_ROOT / "calibration/chart.pdf")
    assert generated.tobytes() == committed.tobytes()
