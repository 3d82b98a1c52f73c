/* The libraries that the command loads must not bind to its copies of fmt and libstdc++. */
{
  local: *;
};
