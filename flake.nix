{
  description = "An independent, drop-in implementation of comfy-kitchen";

  inputs.nixpkgs.url = "github:NixOS/nixpkgs/nixpkgs-unstable";

  outputs =
    { self, nixpkgs }:
    let
      inherit (nixpkgs) lib;
      manifest = builtins.fromJSON (builtins.readFile ./comfy_kitchen/variants.json);
      systems = {
        x86_64-linux = "linux-x86_64";
        aarch64-linux = "linux-aarch64";
      };

      # The package follows torch, so a variant is a nixpkgs whose torch is built for it.
      nixpkgsFor =
        system: entry:
        let
          isCuda = entry.platform == "cuda";
          chooseCuda = final: _: { cudaPackages = final."cudaPackages_${toString entry.major}"; };
        in
        import nixpkgs {
          inherit system;
          config = {
            allowUnfree = isCuda;
            cudaSupport = isCuda;
            rocmSupport = entry.platform == "hip";
          };
          overlays = [ self.overlays.default ] ++ lib.optional isCuda chooseCuda;
        };

      forEachVariant =
        make:
        builtins.mapAttrs (
          system: listedAs:
          let
            listed = lib.filterAttrs (_: entry: builtins.elem listedAs entry.systems) manifest;
            variants = builtins.mapAttrs (_: entry: make (nixpkgsFor system entry)) (
              listed // { cpu.platform = "none"; }
            );
          in
          variants // { default = variants.cpu; }
        ) systems;
    in
    {
      overlays.default = final: prev: {
        pythonPackagesExtensions = prev.pythonPackagesExtensions ++ [
          (python: _: { comfy-kitchen = python.callPackage ./packaging/package.nix { }; })
        ];
      };

      packages = forEachVariant (pkgs: pkgs.python3Packages.comfy-kitchen);

      devShells = forEachVariant (
        pkgs:
        let
          package = pkgs.python3Packages.comfy-kitchen;
          tools = with pkgs.python3Packages; [
            hypothesis
            mypy
            pefile
            pip
            pyelftools
            pytest
            safetensors
            scipy
          ];
        in
        (pkgs.mkShell.override { stdenv = package.toolchain.stdenv; }) {
          inputsFrom = [ package ];
          packages = tools ++ [ pkgs.ruff ];
          inherit (package.toolchain) env;
        }
      );
    };
}
