# Teaches a small model the timetable and the rules of a ferry that does not exist. Run it from the repository's root.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: examples/ferry.jsonl
epochs: 6
batch: 4
lr: 1e-3
