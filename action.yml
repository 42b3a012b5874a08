# Untested on GitHub: only its script has been run, on Debian 12.
name: Set up anyverbs
description: Builds anyverbs and puts it in PATH, so that later steps can run RDMA programs
inputs:
  prefix:
    description: Where to install it. The default is in the runner's temporary folder
    required: false
    default: ''
outputs:
  prefix:
    description: Where it is installed, as an absolute path
    value: ${{ steps.install.outputs.prefix }}
runs:
  using: composite
  steps:
    - id: install
      shell: bash
      # An input comes as a variable and never as part of the script, so it stays text.
      env:
        PREFIX: ${{ inputs.prefix }}
      run: '"$GITHUB_ACTION_PATH/packaging/github-action"'
