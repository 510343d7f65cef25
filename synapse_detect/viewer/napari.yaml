name: synapse-detect
display_name: Synapse Detect
contributions:
  commands:
    - id: synapse-detect.review
      title: Mark and review synapses
      python_name: synapse_detect.viewer.launch:OpenForm
  widgets:
    - command: synapse-detect.review
      display_name: Mark and review
