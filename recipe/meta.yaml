{% set manifest = load_file_data("../comfy_kitchen/variants.json", from_recipe_dir=True) %}
{% set version = load_file_regex(load_file="../comfy_kitchen/_version.py", regex_pattern='__version__ = "(.+)"', from_recipe_dir=True)[1] %}
{# conda-build first renders the recipe without any variant. #}
{% set entry = manifest.get(ck_variant | string, manifest.cu12) %}
{% set pip_install = "python -m pip install -v --no-deps --no-build-isolation" %}

package:
  name: comfy-kitchen-split
  version: {{ version }}

# Named one by one, since the whole tree would bring its build folders and virtual environments along.
source:
  {% for folder in ["cmake", "comfy_kitchen", "csrc", "packaging"] %}
  - path: ../{{ folder }}
    folder: {{ folder }}
  {% endfor %}
  {% for file in ["CMakeLists.txt", "LICENSE", "README.md", "pyproject.toml"] %}
  - path: ../{{ file }}
  {% endfor %}

build:
  number: 0
  skip: true  # [not linux]

outputs:
  - name: comfy-kitchen
    build:
      noarch: python
      string: py_0
      script: COMFY_KITCHEN_BUILD=none {{ pip_install }} .
      entry_points:
        - comfy-kitchen = comfy_kitchen.cli:main
    requirements:
      host:
        - python 3.10.*
        - pip
        - scikit-build-core >=0.11.2
      run:
        - python >=3.10
        - numpy
        - pytorch >=2.5.1
    test:
      requires:
        - pytorch * cpu_generic*
      commands:
        - comfy-kitchen doctor

  # One name for both majors, so that the solver picks the build that fits the environment's cuda-version.
  - name: comfy-kitchen-cuda
    build:
      string: {{ ck_variant }}_0
      python_version_independent: true
      ignore_run_exports_from:
        - python
      # Conda keeps cudart in the prefix's lib, three folders above the module.
      script: >-
        COMFY_CUDA_ARCHS="${COMFY_CUDA_ARCHS:-all}" {{ pip_install }}
        '--config-settings=cmake.define.CK_RPATH=$ORIGIN/../../..' ./packaging/{{ ck_variant }}
      script_env:
        - COMFY_CUDA_ARCHS
    requirements:
      build:
        - {{ compiler("cxx") }}
        - {{ stdlib("c") }}
        - cuda-nvcc_{{ target_platform }} {{ entry.release_toolkit }}.*
        - cmake >=3.26
        - ninja
      host:
        - python 3.10.*
        - pip
        - scikit-build-core >=0.11.2
        - cuda-version {{ entry.release_toolkit }}.*
        - cuda-cudart-dev
      run:
        - python >=3.10
        - comfy-kitchen =={{ version }}
        - cuda-version >={{ entry.major }},<{{ entry.major + 1 }}
    test:
      requires:
        - pyelftools
        - pytorch * cpu_generic*
      commands:
        - python -c "import torch, comfy_kitchen_{{ ck_variant }}._C"
        - comfy-kitchen doctor
        - comfy-kitchen audit {{ "--partial" if environ.get("COMFY_CUDA_ARCHS") else "" }} "$PREFIX"/lib/python3.??/site-packages/comfy_kitchen_{{ ck_variant }}/_C.abi3.so

about:
  summary: An independent, drop-in implementation of comfy-kitchen, fused and quantized GPU kernels for diffusion models
  license: Apache-2.0
  license_file: LICENSE
