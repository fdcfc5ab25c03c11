# It needs data.train and data.test: WikiText-2's wiki.valid.raw and wiki.test.raw.
params:
  +exp: oneshot_smollm2
cases:
  - method: dense
  - {method: magnitude, method.budget: uniform, method.pattern: "2:4"}
  - {method: "wanda,ria,sparsegpt", method.pattern: "2:4"}

paper:
  title: "No paper: SmolLM2-135M-Instruct pruned to 2:4 in one shot, on WikiText-2"
  cost: 15 minutes on one CPU core
  test_examples: 64
  notes: >-
    WikiText-2's raw rows (Merity et al. 2016) are joined by blank lines and cut into windows of
    256 tokens. The first 32 of the validation file calibrate, and the first 64 of the test file
    score, in float32. The seven matrices of each block are pruned, and the tied embedding stays
    dense. Papers calibrate on C4 and score longer windows, so their figures do not compare.
