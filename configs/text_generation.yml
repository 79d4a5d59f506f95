# Add this to a run's config files to sample from its latest checkpoint:
#   python deepy.py generate.py -d configs tiny.yml text_generation.yml
text_gen_type: unconditional
num_samples: 4
maximum_tokens: 100
temperature: 0.8
top_p: 0.95
