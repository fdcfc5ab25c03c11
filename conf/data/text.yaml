_target_: sparsetrain.data.text
train: null # A text file, or a table with a column of text. It may be gzipped.
test: null # By default, the last tenth of the training text.
validation: 0 # Training examples to hold out: a count or a fraction.
length: 256 # The tokens in a window.
test_windows: null # Score only this many windows, from the start.
text_column: text # For a table.
lines_as_rows: false # Join a text file's lines by blank lines, as WikiText's perplexities do.
name: null # A dataset on the Hugging Face hub, or its folder. train and test then name its splits.
subset: null # Its configuration, such as wikitext-2-raw-v1.
tokenizer: null # A name, a folder or bytes. By default that of model=hf, and otherwise bytes.
