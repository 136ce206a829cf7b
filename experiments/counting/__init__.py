"""What a real step does at any size, counted without doing it. `python -m experiments.counting --help`"""
