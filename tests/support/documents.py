"""PDFs that another library has written."""

import io


def pdf(*texts):
    from matplotlib.backends.backend_pdf import PdfPages
    from matplotlib.figure import Figure

    with PdfPages(file := io.BytesIO()) as pages:
        for text in texts:
            (figure := Figure()).text(0.1, 0.5, text)
            pages.savefig(figure, transparent=True)
    return file.getvalue()
