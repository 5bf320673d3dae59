"""What takes more than one rank to know, and what several rules share."""
