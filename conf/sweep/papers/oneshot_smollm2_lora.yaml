# It needs data.train and data.test: WikiText-2's wiki.valid.raw and wiki.test.raw.
params:
  +exp: oneshot_smollm2
  method: sparsegpt
  method.pattern: "2:4"
  lora.rank: 16
  optim.lr: 5.0e-4
  train.steps: 50
  train.batch_size: 4

paper:
  title: "No paper: SmolLM2-135M-Instruct at 2:4, recovered with LoRA under the masks"
  cost: 20 minutes on one CPU core
  test_examples: 64
  notes: >-
    SparseGPT prunes as in oneshot_smollm2, and adapters then train on 200 windows of WikiText-2's
    validation file. The score is that of the merged model, which is still 2:4. The settings were
    fixed beforehand, and not tuned. Some of the gain comes from meeting Wikipedia's style, which
    would help the dense model too.
