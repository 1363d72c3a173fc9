# Stands in for nixpkgs, so that the flake can be evaluated offline. It shows that our Nix code is sound and makes the
# right choices. It cannot show that the real nixpkgs has these names, or that the package builds.
{
  outputs = _: { lib = import ./lib.nix; };
}
