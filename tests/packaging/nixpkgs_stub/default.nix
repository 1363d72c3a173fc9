{ system, config, overlays }:
let
  # Serialising the inputs forces every one of them.
  make =
    name: inputs:
    let
      result = derivation {
        inherit name system;
        builder = "/bin/false";
        description = builtins.toJSON inputs;
      };
    in
    result // { all = [ result ]; };
  named = suffix: names: builtins.listToAttrs (map (name: { inherit name; value = make (name + suffix) { }; }) names);
  overridable = build: { override = overrides: arguments: build (overrides // arguments); };
  cuda = major: named "-${major}" [ "backendStdenv" "cccl" "cuda_crt" "cuda_cudart" "cuda_nvcc" ] // { cudaMajorVersion = major; };

  base = named "" [ "autoAddDriverRunpath" "ruff" "stdenv" ] // {
    lib = import ./lib.nix;
    symlinkJoin = arguments: make arguments.name arguments;
    mkShell = overridable (arguments: make "shell" arguments // { inherit (arguments) env; });
    cudaPackages_12 = cuda "12";
    cudaPackages_13 = cuda "13";
    rocmPackages = named "" [ "clr" "rocm-comgr" "rocm-device-libs" "rocm-runtime" ] // { llvm = named "" [ "clang" ]; };
    pythonPackagesExtensions = [ ];
    python3Packages = builtins.foldl' (previous: extend: previous // extend final.python3Packages previous) python final.pythonPackagesExtensions;
  };
  python = named "" [ "cmake" "hypothesis" "mypy" "ninja" "numpy" "pefile" "pip" "pyelftools" "pytest" "safetensors" "scikit-build-core" "scipy" ] // {
    torch = make "torch" { } // {
      inherit (config) cudaSupport rocmSupport;
      inherit (final) cudaPackages;
    };
    buildPythonPackage = overridable (
      arguments: make arguments.pname arguments // arguments.passthru // { inherit (arguments) env version; }
    );
    callPackage = file: extra: import file (builtins.intersectAttrs (builtins.functionArgs (import file)) (final // final.python3Packages) // extra);
  };
  final = builtins.foldl' (previous: overlay: previous // overlay final previous) base overlays;
in
final
