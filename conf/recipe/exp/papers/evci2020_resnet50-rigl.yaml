# @package _global_
method:
  end: 78.125% # Step 25,000.
