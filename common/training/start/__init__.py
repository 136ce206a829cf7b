"""How a run starts. Read the files in this order:

folder.py      which run folder this start means
origin.py      what it starts from: random weights, stored weights, another run, or its own last checkpoint
find.py        how that is found, and refusals.py for the settings that contradict it
defaults.py    what the user has left unsaid, and new_tokens.py for LoRA; teacher.py for a distillation
planned.py     on GPUs, the layout that nobody has set
fitting.py     the config for a job of this size
resolve.py     the `Start` that follows from that, the job and the data; resume.py for a stored run's state
run.py         all of the above, agreed between the ranks and under the folder's lock, before a framework is imported
frozen.py      the base that frozen weights come from; reference.py for the model that preference tuning compares with
start_copy.py  the run's own hold on checkpoints that another run may delete
"""
