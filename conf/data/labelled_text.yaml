_target_: sparsetrain.data.labelled_text
train: null # CSV, TSV, JSON Lines, JSON or Parquet, gzipped or not.
test: null # By default, about a tenth of the training rows.
validation: 0 # Training examples to hold out: a count or a fraction.
text_column: text # Or two, for sentence pairs: [premise,hypothesis].
label_column: label
numeric: false # Whether the labels are values and not classes. task=regression sets it.
unlabelled: null # The label of the rows to leave out, such as -1 in SNLI.
check_labels: true # Refuse labels that look like mistakes, such as -1, nan, a list or a total.
verbatim: true # Keep each text as it was written. false drops the whitespace around it.
length: 128 # Longer texts are cut off at this many tokens.
name: null # A dataset on the Hugging Face hub, or its folder. train and test then name its splits.
subset: null # Its configuration, such as sst2.
tokenizer: null # A name, a folder or bytes. By default that of model=hf, and otherwise bytes.
