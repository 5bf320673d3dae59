"""A small job with faults to choose from. Its folder holds nothing else, as it joins the path."""
