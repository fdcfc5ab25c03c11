_target_: sparsetrain.data.labelled_text
train: null # CSV, TSV, JSON Lines or Parquet.
test: null # By default, a tenth of the training rows.
validation: 0 # Training examples to hold out: a count or a fraction.
text_column: text
label_column: label
numeric: false # Whether the labels are values and not classes. task=regression sets it.
length: 128 # Longer texts are cut off at this many tokens.
name: null # A dataset on the Hugging Face hub. train and test then name its splits.
subset: null # Its configuration, such as sst2.
tokenizer: null # A name, a folder or bytes. By default that of model=hf, and otherwise bytes.
