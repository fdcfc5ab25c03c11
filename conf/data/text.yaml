_target_: sparsetrain.data.text
train: null # A text file or a table, gzipped or not; a glob of shards; or hf://datasets/OWNER/NAME/FILE.
test: null # By default, the last tenth of the training text.
validation: 0 # Training examples to hold out: a count or a fraction.
length: null # The tokens in a window. For model=hf 2,048, or as many as it takes. Otherwise 256.
bos: auto # Each window starts with the tokenizer's BOS, if it adds one. Or each, once, papers.
train_windows: auto # All, or the first 4 million tokens if the run does not train. Or a number, or null for all.
test_windows: null # Score only this many windows, from the start.
text_column: text # For a table.
lines_as_rows: false # Join a text file's lines by blank lines, as WikiText's perplexities do.
name: null # A dataset on the Hugging Face hub, or its folder. train and test then name its splits or slices.
subset: null # Its configuration, such as wikitext-2-raw-v1.
tokenizer: null # A name, a folder or bytes. By default that of model=hf, and otherwise bytes.
