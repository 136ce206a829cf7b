"""How a run starts. Read the files in this order:

folder.py      which run folder this start means
origin.py      what it starts from: random weights, stored weights, another run, or its own last checkpoint
defaults.py    what the user has left unsaid, and new_tokens.py for LoRA
resume.py      the step, the place in the data and the schedule's anchor that follow from that
frozen.py      the base that frozen weights come from
run.py         all of the above, checked and agreed between the ranks, before a framework is imported
start_copy.py  the run's own hold on checkpoints that another run may delete
opening.py     the backend starts and loads; only then does the run folder change
recovery.py    saving, and starting again from an earlier save after a bad step
"""
