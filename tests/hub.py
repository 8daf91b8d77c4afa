"""For the tests that read a real model from the Hugging Face Hub."""

import pytest
from huggingface_hub import get_hf_file_metadata, hf_hub_url


def skip_without_the_hub(name):
    """This runs none of our code, so a fault of ours cannot pass for a missing network."""
    try:
        get_hf_file_metadata(hf_hub_url(name, "config.json"))
    except Exception as error:  # the client's own, which differ by version
        pytest.skip(f"the Hub's {name} is out of reach: {error}")
