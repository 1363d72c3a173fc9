# comfy-kitchen with the kernels that fit this package set's torch.
{
  lib,
  stdenv,
  buildPythonPackage,
  symlinkJoin,
  autoAddDriverRunpath,
  rocmPackages,
  cmake,
  ninja,
  scikit-build-core,
  numpy,
  pefile,
  pyelftools,
  torch,
}:
let
  inherit (torch) cudaPackages;

  # Nix keeps cudart apart from nvcc. The build checks that the two are of one release.
  cudaLibraries = [
    cudaPackages.cuda_cudart
    (cudaPackages.cccl or cudaPackages.cuda_cccl)
  ]
  ++ lib.optional (lib.versionAtLeast cudaPackages.cudaMajorVersion "13") cudaPackages.cuda_crt;
  cudart = symlinkJoin {
    name = "cudart-root";
    paths = lib.concatMap (package: package.all) cudaLibraries;
  };
  rocm = symlinkJoin {
    name = "rocm-root";
    paths = with rocmPackages; [
      clr
      rocm-comgr
      rocm-device-libs
      rocm-runtime
    ];
  };

  toolchain =
    if torch.cudaSupport then
      {
        stdenv = cudaPackages.backendStdenv;
        programs = [
          autoAddDriverRunpath
          cudaPackages.cuda_nvcc
        ];
        libraries = cudaLibraries;
        env = {
          COMFY_KITCHEN_BUILD = "cuda";
          CUDACXX = "${cudaPackages.cuda_nvcc}/bin/nvcc";
          SKBUILD_CMAKE_DEFINE = "CK_CUDART_ROOT=${cudart};CK_RPATH=${lib.getLib cudaPackages.cuda_cudart}/lib";
        };
      }
    else if torch.rocmSupport then
      {
        inherit stdenv;
        programs = [ rocmPackages.clr ];
        libraries = [ rocm ];
        env = {
          COMFY_KITCHEN_BUILD = "rocm";
          ROCM_PATH = "${rocm}";
          HIPCXX = "${rocmPackages.llvm.clang}/bin/clang++";
          HIP_DEVICE_LIB_PATH = "${rocmPackages.rocm-device-libs}/amdgcn/bitcode";
          SKBUILD_CMAKE_DEFINE = "CK_RPATH=${rocmPackages.clr}/lib";
        };
      }
    else
      {
        inherit stdenv;
        programs = [ ];
        libraries = [ ];
        env.COMFY_KITCHEN_BUILD = "none";
      };
in
(buildPythonPackage.override { inherit (toolchain) stdenv; }) {
  pname = "comfy-kitchen";
  version = builtins.head (
    builtins.match ''.*__version__ = "([^"]+)".*'' (builtins.readFile ../comfy_kitchen/_version.py)
  );
  src = lib.cleanSource ../.;
  pyproject = true;

  build-system = [
    cmake
    ninja
    scikit-build-core
  ];
  # The sandbox shows no GPU, so CMake builds for every architecture in the manifest.
  dontUseCmakeConfigure = true;
  nativeBuildInputs = toolchain.programs;
  buildInputs = toolchain.libraries;
  inherit (toolchain) env;

  dependencies = [
    numpy
    torch
  ];
  optional-dependencies.audit = [
    pefile
    pyelftools
  ];
  pythonImportsCheck = [
    "comfy_kitchen"
  ]
  ++ lib.optional (torch.cudaSupport || torch.rocmSupport) "comfy_kitchen_native";
  passthru = { inherit toolchain; };

  meta = {
    description = "Fused and quantized GPU kernels for diffusion models";
    license = lib.licenses.asl20;
    mainProgram = "comfy-kitchen";
    platforms = lib.platforms.linux;
  };
}
