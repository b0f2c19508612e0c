import pytest

import raybuffer as rb


@pytest.fixture(params=["buffer", "handle"])
def make(request):
    """Makes a buffer from a spec: in this process, and then served."""
    return rb.Buffer if request.param == "buffer" else request.getfixturevalue("pooled")
