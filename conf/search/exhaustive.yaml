defaults:
  - /schema/SearchSpec@_here_
  - _self_

name: exhaustive
