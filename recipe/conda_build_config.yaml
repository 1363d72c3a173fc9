# The CUDA variants of comfy_kitchen/variants.json, which gives each its toolkit and architectures.
ck_variant:
  - cu12
  - cu13
cxx_compiler:
  - gxx
cxx_compiler_version:
  - "13"
c_stdlib:
  - sysroot
c_stdlib_version:
  - "2.28"
