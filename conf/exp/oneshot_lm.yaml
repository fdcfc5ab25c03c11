# @package _global_
# The protocol of the papers on SparseGPT and Wanda, for any model.name= and method=: calibrate on
# 128 windows from C4's first shard, and score on WikiText-2's test split. A window has 2,048
# tokens, or as many as the model takes. data.train and data.test may also name local files.
defaults:
  - override /data: text
  - override /model: hf
  - _self_

data:
  # For WikiText-2: hf://datasets/Salesforce/wikitext/wikitext-2-raw-v1/train-00000-of-00001.parquet
  train: hf://datasets/allenai/c4/en/c4-train.00000-of-01024.json.gz
  test: hf://datasets/Salesforce/wikitext/wikitext-2-raw-v1/test-00000-of-00001.parquet
  lines_as_rows: if_plain # So wiki.test.raw gives the same tokens as the hub's table.
  bos: papers

train:
  epochs: 0
  calibration_examples: 128
  calibration_order: random
  eval_batch_size: 1
