defaults:
  - serving
  - stability
  - common
  - _self_

top: 15  # rows on the terminal; the result has all
supplied:
  path: null  # a CSV or JSON table of durations, which is ranked in place of a model
  unit: null  # ns, us, ms or s, where the table names none
  decimal: null  # point or comma, where the table leaves it open
