{
  inherit (builtins) concatMap;
  optional = condition: item: if condition then [ item ] else [ ];
  filterAttrs =
    keep: set: removeAttrs set (builtins.filter (name: !keep name set.${name}) (builtins.attrNames set));
  versionAtLeast = version: floor: builtins.compareVersions version floor >= 0;
  cleanSource = toString;
  getLib = package: package;
  licenses.asl20 = "asl20";
  platforms.linux = [ ];
}
