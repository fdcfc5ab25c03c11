"""The science of a run: the job, its stages, and the experiments that are made of stages."""
