"""One rank's facts, turned into what the rules may believe of it.

Only this package judges stacks, CPU use, GPU readings and the text of errors.
"""
